extends: pet.yaml
task: {text: [title, body], shots: 25}
steps:
  pet:
    unlabelled: 40000
    patterns:
      - "{mask} : {title} {body}"
      - "{mask} News: {title} {body}"
      - "{title} ( {mask} ) {body}"
      - "{title} {body} ( {mask} )"
      - "[ Category: {mask} ] {title} {body}"
      - "{mask} - {title} {body}"
    verbalizer: {World: World, Sports: Sports, Business: Business, Sci/Tech: Tech}
