# evaluate: ImageNet-S50 with its object masks. Requires --data.root.
# --model.name selects another model or a checkpoint.
data:
  class_path: ImageNetS50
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
