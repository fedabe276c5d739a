"""Datasets, augmentation and the loader that feeds training."""
