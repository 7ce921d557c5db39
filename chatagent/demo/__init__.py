"""The offline demo. It reads the package's sample data, and no user data except the theme setting."""
