"""What each column is and what it is used for, decided alike for every format."""
