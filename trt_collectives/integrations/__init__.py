"""Every patch and private name of another library."""
