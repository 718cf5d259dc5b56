"""The rules that look at one profile. `advise` lists what they find, and `calibrate` what grew."""
