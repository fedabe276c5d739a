"""From a dataset and a pre-trained network to a cfg and starting weights: what `darkpy new` chooses."""
