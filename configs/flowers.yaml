# evaluate: Flowers-102 with its object masks. Requires --data.root.
# --model.name selects another model or a checkpoint.
data:
  class_path: Flowers
model:
  name: resnet18
target: predicted
methods: [auto, random, centre]
metrics:
  - faithfulness
  - grid_pointing
  - randomisation
  - log_odds
  - pointing
  - mass
  - delta_f
