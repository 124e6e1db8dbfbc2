# DAPT on each task's own domain, and on another.
extends: table5.yaml
arms: [base, dapt, not_dapt]
