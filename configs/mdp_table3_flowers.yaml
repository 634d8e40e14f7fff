# evaluate: Table 3 of the MDP paper on Flowers-102, delta_f of seven perturbations.
# For the other columns, set --model.name to vit_base_patch16_224, swin_tiny_patch4_window7_224 or a checkpoint.
data:
  class_path: Flowers
model:
  name: resnet50
methods: []
metrics: [delta_f]
