"""The live page: a rule and its task, serialized for the JavaScript runtime in page/."""
