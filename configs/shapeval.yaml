# train: the default config.
# Train the MDP paper's CNN on SHAPEval, then explain the ramp image and 15 shuffled copies.
data:
  class_path: SHAPEval
model:
  name: cnn
  lr: 1.0e-4
trainer:
  max_epochs: 10
target: [0, 1]
# The paper uses 10,000 evaluations, as the config mdp_table1 does.
methods:
  - {name: shap-mdp, max_evals: 300}
  - {name: shap-median-dp, max_evals: 300}
  - {name: shap-black, max_evals: 300}
  - {name: shap-white, max_evals: 300}
  - {name: shap-blur-5, max_evals: 300}
  - {name: shap-blur-15, max_evals: 300}
  - {name: shap-blur-51, max_evals: 300}
  - {name: shap-telea, max_evals: 300}
  - {name: shap-navier-stokes, max_evals: 300}
  - {name: shap-mdp-cell, max_evals: 300}
  - {name: shap-grey, max_evals: 300}
  - cpda
  - zero
  - random
  - centre
metrics: [residual]
