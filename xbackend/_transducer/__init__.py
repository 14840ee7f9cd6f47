"""What the transducer's losses and its search mean, for every framework and device."""
