//! What a close promises, and to whom.
