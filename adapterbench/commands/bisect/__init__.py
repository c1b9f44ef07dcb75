"""`bisect`: the commit of PEFT that changed the time, the memory or the output."""
