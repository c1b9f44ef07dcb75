"""Where an adapter's overhead lies, and what each remedy gains."""
