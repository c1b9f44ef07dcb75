"""`training`: what a training step costs, against full fine-tuning."""
