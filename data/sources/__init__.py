"""Files and Hub data sets as streams of numbered records. Nothing here knows what a row means."""
