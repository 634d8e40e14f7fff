# evaluate: Figure 6 of the CPDA paper, one map for each of the top two classes.
# Requires --data.root and --model.name.
target: top-2
methods: [cpda]
metrics: []
