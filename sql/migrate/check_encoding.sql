DO $$
BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE 'outbox: the database''s encoding is %, which cannot hold every message: use a UTF8 database',
            current_setting('server_encoding') USING ERRCODE = 'OB004';
    END IF;
END $$;
