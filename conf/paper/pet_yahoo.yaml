extends: pet.yaml
task: {text: [question, answer], shots: 10}
steps:
  pet:
    unlabelled: 100000
    patterns:
      - "{mask} : {question} {answer}"
      - "{mask} Question: {question} {answer}"
      - "{question} ( {mask} ) {answer}"
      - "{question} {answer} ( {mask} )"
      - "[ Category: {mask} ] {question} {answer}"
      - "{mask} - {question} {answer}"
    verbalizer:
      1: Society
      2: Science
      3: Health
      4: Education
      5: Computer
      6: Sports
      7: Business
      8: Entertainment
      9: Relationship
      10: Politics
