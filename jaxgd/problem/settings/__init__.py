"""The values that differ from lane to lane, and the functions that get them."""
