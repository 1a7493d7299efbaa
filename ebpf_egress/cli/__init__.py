"""Each group of commands has one file here, which only parses arguments and prints results."""
