# train: a synthetic task with exact Shapley maps. --data.name is colour, spatial, saturated or interaction.
# To explain the task's label function instead of a CNN, run evaluate with --model.name generator.
data:
  class_path: Task
  init_args:
    name: colour
    limit: 20
model:
  name: cnn
  lr: 1.0e-3
trainer:
  max_epochs: 20
target: 1
output: logit  # The ground truth is the Shapley map of the label function's score, not of a probability.
methods:
  - {name: shap-mdp, max_evals: 500}
  - {name: shap-mdp-cell, max_evals: 500}
  - {name: shap-grey, max_evals: 500}
  - {name: shap-mean, max_evals: 500}
  - {name: shap-black, max_evals: 500}
  - {name: shap-blur-15, max_evals: 500}
  - {name: shap-marginal, max_evals: 500}
  # patch and stride match the true cells, which Partition SHAP's tree does not align with.
  # The occlusion entries differ only in their perturbation.
  - {name: cpda, patch: 8, stride: 8}
  - {name: pda, patch: 8, stride: 8}
  - {name: occlusion, patch: 8, stride: 8, perturbation: mean, label: occlusion-mean}
  - {name: occlusion, patch: 8, stride: 8, perturbation: grey, label: occlusion-grey}
  - {name: occlusion, patch: 8, stride: 8, perturbation: mdp, label: occlusion-mdp}
  - gradient
  - integrated-gradients
  - zero
  - random
metrics: [residual]
