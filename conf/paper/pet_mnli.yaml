# The paper also takes the final punctuation off each premise. Do that in your files.
extends: pet.yaml
task: {text: [premise, hypothesis], shots: 33}
steps:
  pet:
    unlabelled: 30000
    patterns:
      - pattern: &quoted '" {premise} " ?{sep}{mask} , " {hypothesis} "'
        verbalizer: &right {contradiction: Wrong, entailment: Right, neutral: Maybe}
      - pattern: *quoted
        verbalizer: &yes {contradiction: "No", entailment: "Yes", neutral: Maybe}
      - {pattern: &plain "{premise} ?{sep}{mask} , {hypothesis}", verbalizer: *right}
      - {pattern: *plain, verbalizer: *yes}
