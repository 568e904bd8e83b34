"""An interactive window in which the mouse applies damage."""
