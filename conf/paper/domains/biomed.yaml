domain: {files: domains/biomed}
steps:
  not_dapt: {files: domains/reviews}
