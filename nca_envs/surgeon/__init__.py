"""The surgeon env: an external agent cuts stray growths from an organism that a frozen rule maintains."""
