"""Reads what the models are given: prompts, data sets, images and audio."""
