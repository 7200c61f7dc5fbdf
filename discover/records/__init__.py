"""The data that the other layers exchange. Imports nothing from them."""
