# evaluate: Figure 7 of the CPDA paper. The figures show the negative evidence of each image that has any.
# Requires --data.root and --model.name.
methods: [cpda]
metrics: []
pictures: null
