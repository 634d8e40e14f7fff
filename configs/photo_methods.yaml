# evaluate: Partition SHAP with several perturbations, and the cheaper methods, on natural images.
# Requires --data.root and --model.name.
methods:
  - {name: shap-mdp, max_evals: 500}
  - {name: shap-mean, max_evals: 500}
  - {name: shap-black, max_evals: 500}
  - {name: shap-blur-51, max_evals: 500}
  - {name: occlusion, patch: 32, stride: 16}
  - cpda
  - lime
  - gradient
  - integrated-gradients
  - gradcam
  - random
  - centre
metrics:
  - {name: relevance_gain, steps: 20}
  - {name: relevance_gain, fill: blur-51, steps: 20}
  - log_odds
