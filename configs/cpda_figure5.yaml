# evaluate: Figure 5 of the CPDA paper, maps for several values of patch and stride.
# Requires --data.root and --model.name.
methods:
  - cpda
  - {name: cpda, stride: 1, label: stride-1}
  - {name: cpda, stride: 2, label: stride-2}
  - {name: cpda, stride: 10, label: stride-10}
  - {name: cpda, patch: 10, stride: 10, label: patch-10}
  - {name: cpda, patch: 40, stride: 10, label: patch-40}
metrics: [log_odds]
