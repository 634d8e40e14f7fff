# evaluate: Table 3 of the MDP paper on Oxford-IIIT Pets, delta_f of seven perturbations.
# For a model trained on the breeds, set --model.name to a checkpoint from the config finetune.
data:
  class_path: Pets
model:
  name: vit_base_patch16_224
methods: []
metrics: [delta_f]
