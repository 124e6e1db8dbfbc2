domain: {files: domains/news}
steps:
  not_dapt: {files: domains/cs}
