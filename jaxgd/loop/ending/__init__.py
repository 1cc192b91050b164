"""What becomes of the lanes after their last step."""
