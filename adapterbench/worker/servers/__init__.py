"""What all engines that run the arms in a server share."""
