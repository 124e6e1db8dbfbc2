domain: {files: domains/cs}
steps:
  not_dapt: {files: domains/news}
