"""`pad.profile`: where a function's time goes, and what more workers would do for it."""
