"""Finding the run among the values of other tools' files: the model, whose state is whose, and what was lost."""
