"""Cases: recording a branch as a regression test, playing back its model replies, and comparing outcomes."""
