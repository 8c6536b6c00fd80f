"""Input and output processing: text to engine requests, and engine outputs to text. It uses neither HTTP nor Ray."""
