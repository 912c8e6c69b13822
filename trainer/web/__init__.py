"""The web page that shows runs, as a live server and as an offline report."""
