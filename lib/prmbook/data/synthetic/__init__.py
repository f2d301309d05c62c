"""Generated word problems, used to train the pocket models and to run the demos."""
