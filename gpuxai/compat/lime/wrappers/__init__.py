"""Other libraries' functions, in the form that lime takes them."""
