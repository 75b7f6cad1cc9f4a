"""Read files and Hub data sets as streams of numbered records. `data/rows.py` decides what a record means."""
