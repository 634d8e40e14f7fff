# evaluate: Figure 4 of the CPDA paper, log-odds of CPDA, PDA, LIME and the gradient.
# Requires --data.root and --model.name.
# The paper uses {name: pda, stride: 1, samples: 10}, which needs 175 times as many evaluations as the entry below.
methods:
  - cpda
  - {name: pda, samples: 5}
  - lime
  - gradient
  - random
  - centre
metrics: [log_odds]
