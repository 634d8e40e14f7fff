# train: ROAR and KAR on a synthetic task. --data.name is colour, spatial, saturated or interaction.
# The methods differ only in their perturbation, so retraining ranks the perturbations.
data:
  class_path: Task
  init_args:
    name: spatial
    samples: 600
    limit: 100
model:
  name: cnn
  lr: 1.0e-3
trainer:
  max_epochs: 30
target: predicted
output: logit
methods:
  - {name: shap-mdp, max_evals: 100}
  - {name: shap-mdp-cell, max_evals: 100}
  - {name: shap-grey, max_evals: 100}
  - {name: shap-mean, max_evals: 100}
  - {name: shap-black, max_evals: 100}
  - {name: shap-blur-15, max_evals: 100}
  - {name: shap-marginal, max_evals: 100}
  - random
metrics: [residual, faithfulness]
roar:
  fills: [mean, road]
