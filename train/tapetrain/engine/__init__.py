"""The update, the loop around it, and the state that a resume needs."""
