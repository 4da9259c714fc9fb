"""What is the same for every API: connections, access, reading bodies and sending replies."""
