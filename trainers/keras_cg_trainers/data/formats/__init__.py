"""A reader for each file format. `data.open_data` chooses among them."""
