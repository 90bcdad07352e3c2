"""Turn images, audio and video into cells, on threads that no other request waits for."""
