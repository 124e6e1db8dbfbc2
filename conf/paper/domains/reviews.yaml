domain: {files: domains/reviews}
steps:
  not_dapt: {files: domains/biomed}
