extends: pet.yaml
task: {shots: 20}
steps:
  pet:
    unlabelled: 50000
    patterns:
      - "It was {mask} . {text}"
      - "{text} . All in all, it was {mask} ."
      - "Just {mask} !{sep}{text}"
      - "{text}{sep}In summary, the restaurant is {mask} ."
    verbalizer: {1: terrible, 2: bad, 3: okay, 4: good, 5: great}
