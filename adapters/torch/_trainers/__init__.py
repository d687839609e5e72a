"""What the trainers' integrations share."""
