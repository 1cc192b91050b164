"""Many runs at once, one lane for each setting."""
